"""What a trainer decides and checks before its first step."""
