from onnxpost.cli import main

main()
