"""`QArray`: its type, and the functions that make one."""
