"""Small random parts, made of what people do in PyTorch, and each fast path beside the plain one.

cd tests
python -m random_modules 0 100                  # these seeds, and how each path fared
python -m random_modules 0 100 --paths lora     # one path, for every seed that it suits
python -m random_modules 17 --source            # the source of one
python -m random_modules 17 --idioms Balanced   # the same part, with just these idioms
"""
