"""Click prediction and next-item ranking on sharded embedding tables."""
