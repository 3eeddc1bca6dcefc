"""Each runner turns a Plan into a Run."""
