"""Other projects' files, turned into jobs for the judge, and its verdicts turned into theirs."""
