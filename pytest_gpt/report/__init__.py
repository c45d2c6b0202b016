"""Records in; terminal text, JSON, JUnit XML, Markdown, annotations and HTML out. Advice is spelled here."""
