"""How well models predict text and chats, and how they do on lm-evaluation-harness's tasks."""
