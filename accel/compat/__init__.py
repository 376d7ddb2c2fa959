"""All that exists only because Lightning has it. Importing this package imports and patches nothing."""
