"""Sphinx's settings for `make docs`."""

project = html_title = "torchstick"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,Distribution,Transform,MixtureSameFamily,Categorical,Dirichlet,TransformedDistribution,BaseEstimator,ClassifierMixin,tuple,BaseException",
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = ["Shape", "Reference"]
napoleon_use_ivar = True
