"""What the two recommender tasks share: file settings, values, sharded tables and saved runs."""
