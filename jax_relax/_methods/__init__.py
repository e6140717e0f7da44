"""The `Method` protocol, and one file per method."""
