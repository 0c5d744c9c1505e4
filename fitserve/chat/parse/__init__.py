"""From the tokens of an answer to text, and from that text to content, reasoning and tool calls."""
