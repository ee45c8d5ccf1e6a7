"""The decode loop that stays on the device, over the engine's weights and KV memory."""
