"""`combine`: one kernel, for every GPU."""
