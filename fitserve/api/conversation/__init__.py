"""From either API's messages to a prompt."""
