"""Reading keys and values: flat or paged, in any format."""
