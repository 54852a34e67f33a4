"""The families, the steps that their conversions share, and the tracing of a file into graphs."""
