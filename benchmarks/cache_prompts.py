"""Prompts for `cache_policy.py`. The policy's constants were fitted on TUNING, with history from PAST."""

PAST = [
    "Explain how vaccines train the immune system.",
    "Write a Python class for a bank account, with deposits, withdrawals and error handling.",
    "Quelles sont les causes principales de la Révolution française ?",
    "A train leaves at 9:00 at 80 km/h, and another follows at 10:30 at 120 km/h. When does it catch up?",
    "Write a short story about a lighthouse keeper who receives a letter from the future.",
    "Write a SQL query for the three best-selling products of each month, and explain it.",
]
TUNING = [
    "Compare renting and buying a home for a young family.",
    "Implement binary search in C, with comments.",
    "Erkläre, wie eine Wärmepumpe funktioniert.",
    "Solve x^2 - 7x + 12 = 0 step by step, and check both roots.",
    "请介绍一下中国茶文化的历史。",
    "Summarise this and suggest next steps: Our checkout service timed out for forty minutes on Tuesday. "
    "A deploy had doubled the number of database connections that each worker opens, the pool ran dry at "
    "the lunchtime peak, and the alert went to a channel that nobody reads. Rolling back fixed it, but "
    "about nine hundred orders were charged twice, because the mobile app retries without a key.",
]
HELD_OUT = [
    "Why did the Roman Empire decline?",
    "Write a JavaScript function that debounces another, and show how to use it.",
    "¿Cómo se prepara una paella valenciana? Explícalo paso a paso.",
    "Prove by induction that the sum of the first n odd numbers is n^2.",
    "日本の四季について説明してください。",
    "Write a poem about the sea in winter.",
    "Give a JSON array of five fictional employees with name, age, department and skills.",
    "Find the bugs and rewrite this:\n\nfn mean(values: Vec<i32>) -> f64 {\n    let total = 0;\n"
    "    for i in 0..=values.len() {\n        total += values[i];\n    }\n    total / values.len()\n}\n\n"
    'fn main() {\n    let v = vec![1, 2, 3];\n    println!("{} of {:?}", mean(v), v);\n}',
]
