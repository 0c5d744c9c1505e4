"""JSON Schemas and Lark grammars, and the grammar that llguidance makes an answer follow."""
