"""Check, analyze and compare. These return records and print nothing."""
