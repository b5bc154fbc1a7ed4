"""What a period's report and a digest say, as records, and their rendering as a mail."""
