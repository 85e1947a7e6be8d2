"""Small blocks of bytes packed into bounded chunks, and their compaction."""
