"""A run as plain data, its loop, its folder and its verification."""
