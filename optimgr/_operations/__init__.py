"""The verbs. Each checks and allocates before it changes anything, so a refusal is harmless."""
