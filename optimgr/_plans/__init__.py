"""Plans, and all else that the callbacks for Lightning and for Hugging Face's Trainer share."""
