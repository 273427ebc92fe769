"""How people begin what they ask an assistant. The model writes the rest.

Left to itself, a model invents many turns that it then answers with an apology, which teach a head little.
"""

_QUESTIONS = """\
What is|What is the|What are|What are the main|What are some|What are the benefits of|What is the best way to|\
What does|What causes|What happens when|What happened|What should I|What is the difference between|Why is|Why do|\
Why did|Why are|How do|How does|How do I|How can I|How did|How is|How many|How much|How should I|How would you|\
Who was|When did|Where can I|Which|Is it|Should I|Can you explain|Can you give me|Can you suggest|Could you describe"""
_EXPLAINING = """\
Explain|Explain the|Explain how|Explain why|Describe|Describe the|Describe how|Tell me about|Teach me|Define|\
Compare|Discuss the|Summarize the|Outline the|Give an overview of|In simple terms,|Help me understand"""
_ADVISING = """\
Give me|Give me some|Give me advice on|List|List three|Name five|Suggest|Recommend|Provide a|Create a|Make a plan for|\
Plan a|Help me|Walk me through|I want to learn|I am planning|I'm trying to|I need to|I have a|My"""
_WRITING = """\
Write a|Write a short|Write a story about|Write a poem about|Write an essay on|Write a paragraph about|\
Write an email to|Write a letter to|Draft a|Compose a|Rewrite this sentence|Translate|Imagine"""
_SOLVING = """\
Write a Python function|Write a function that|Write a program that|Write a script|Write a query|Implement a|\
In Python, how|In JavaScript,|Show me how to|Solve|Calculate the|Find the|If a|A store|There are"""

OPENERS = tuple("|".join([_QUESTIONS, _EXPLAINING, _ADVISING, _WRITING, _SOLVING]).split("|"))
