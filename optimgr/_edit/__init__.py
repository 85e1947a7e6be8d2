"""The one way in which a verb changes anything."""
