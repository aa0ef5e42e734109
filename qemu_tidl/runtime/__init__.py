"""Runs layers on whole numbers: for programs read from files, and for `qt.nn` alike."""
