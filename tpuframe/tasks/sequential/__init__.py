"""Next-item prediction from a log of users, items and times."""
