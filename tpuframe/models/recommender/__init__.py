"""A DLRM-style recommender on sharded embeddings. It is used through `task: recommender`."""
