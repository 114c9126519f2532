"""Trees of sticks: their structure, their builders, and sums and searches over them."""
