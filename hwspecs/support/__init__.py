"""Units, errors, records and file handling, which all three packages use."""
