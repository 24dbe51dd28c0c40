"""What users type and what files store: options, heads, styles and recipes."""
