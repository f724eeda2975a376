"""The decoder, its sharding, and Hugging Face import and export."""
