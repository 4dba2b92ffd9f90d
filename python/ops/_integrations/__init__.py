"""The ops behind the interfaces of other libraries."""
