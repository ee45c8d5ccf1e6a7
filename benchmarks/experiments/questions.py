"""The first eight test questions of GSM8K (Cobbe et al., 2021, "Training Verifiers to Solve Math Word Problems").

Copyright (c) 2021 OpenAI, under the MIT licence: https://github.com/openai/grade-school-math
"""

QUESTIONS = [
    "Janet's ducks lay 16 eggs per day. She eats three for breakfast every morning and bakes muffins for her friends "
    "every day with four. She sells the remainder at the farmers' market daily for $2 per fresh duck egg. How much in "
    "dollars does she make every day at the farmers' market?",
    "A robe takes 2 bolts of blue fiber and half that much white fiber. How many bolts in total does it take?",
    "Josh decides to try flipping a house. He buys a house for $80,000 and then puts in $50,000 in repairs. This "
    "increased the value of the house by 150%. How much profit did he make?",
    "James decides to run 3 sprints 3 times a week. He runs 60 meters each sprint. How many total meters does he run a "
    "week?",
    "Every day, Wendi feeds each of her chickens three cups of mixed chicken feed, containing seeds, mealworms and "
    "vegetables to help keep them healthy. She gives the chickens their feed in three separate meals. In the morning, "
    "she gives her flock of chickens 15 cups of feed. In the afternoon, she gives her chickens another 25 cups of "
    "feed. How many cups of feed does she need to give her chickens in the final meal of the day if the size of "
    "Wendi's flock is 20 chickens?",
    "Kylar went to the store to buy glasses for his new apartment. One glass costs $5, but every second glass costs "
    "only 60% of the price. Kylar wants to buy 16 glasses. How much does he need to pay for them?",
    "Toulouse has twice as many sheep as Charleston. Charleston has 4 times as many sheep as Seattle. How many sheep "
    "do Toulouse, Charleston, and Seattle have together if Seattle has 20 sheep?",
    "Carla is downloading a 200 GB file. Normally she can download 2 GB/minute, but 40% of the way through the "
    "download, Windows forces a restart to install updates, which takes 20 minutes. Then Carla has to restart the "
    "download from the beginning. How load does it take to download the file?",
]
