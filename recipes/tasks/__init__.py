"""The data, rewards and tools that a recipe can name without a path."""

from recipes.tasks import calculator, guessing, orders, shapes, sums, word_problems

DATASETS = {
    "sums": sums.load,
    "products": calculator.load,
    "shapes": shapes.load,
    "orders": orders.load,
    "secrets": guessing.load,
    "word_problems": word_problems.load,
}
TOOLS = {"multiply": "recipes.tasks.calculator:multiply"}
REWARDS = {
    "accuracy_reward": "trl.rewards:accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards:reasoning_accuracy_reward",
    "think_format_reward": "trl.rewards:think_format_reward",
    "get_soft_overlong_punishment": "recipes.tasks.maths:soft_overlong_punishment",
    "math_reward": "recipes.tasks.maths:math_reward",
    "ground_truth_reward": "recipes.tasks.verl:ground_truth_reward",
    "sums_reward": "recipes.tasks.sums:sums_reward",
    "product_reward": "recipes.tasks.calculator:product_reward",
    "colour_reward": "recipes.tasks.shapes:colour_reward",
    "fields_reward": "recipes.tasks.orders:fields_reward",
    "last_number_reward": "recipes.tasks.word_problems:last_number_reward",
}
NEED_MATH = {"accuracy_reward", "reasoning_accuracy_reward", "math_reward", "ground_truth_reward"}
NEED_MATH |= {"accuracy", "length", "cosine"}  # of open-r1
NEED_CHAT = {"accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"}
