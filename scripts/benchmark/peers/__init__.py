"""The benchmark beside other engines, whose results are in docs/benchmark.md.

Read the files in this order:

1. `engines` lists what can be timed, and `cases` says where each model's files are kept.
2. `cpu_engines` and `gpu_engines` are programs that measure one engine on one case, in a fresh process.
3. `cpu_cases` and `gpu_cases` are programs that export a model and record PyTorch's answers.
4. `cpu` and `gpu` start those programs in alternating rounds, and collect their figures.
5. `chart` and `report` turn the figures into a picture and tables, and `command` ties it all together.
"""
