"""What the bridge changes in torch and in other libraries."""
