"""From the files of a data set to rows, and from rows to requests."""
