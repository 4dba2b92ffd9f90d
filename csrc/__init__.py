"""The native libraries' sources, and their build."""
