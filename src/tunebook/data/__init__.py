"""What any kind of data needs: tables, the shard cache, batch plans and packing."""
