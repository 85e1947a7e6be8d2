"""What differs between optimizer classes: a `Rule` for each."""
