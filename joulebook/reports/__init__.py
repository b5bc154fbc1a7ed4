"""What people read: the wording, tables and charts of jobs, mail, statements, budgets and replays."""
