"""Joint distributions of many categorical variables, without their table."""
