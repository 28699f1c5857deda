"""A competition folder -> ragged `Events` -> sampled, length-sorted batches."""
