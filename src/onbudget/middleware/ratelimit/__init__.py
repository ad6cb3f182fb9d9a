"""The rate limit layer, and the stores for its token buckets."""
