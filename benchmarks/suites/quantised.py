from benchmarks.harness import Comparison, Job


def comparisons(bench):
    plain, gptq, mxfp4 = inputs = [bench.model(name) for name in ("base", "gptq", "mxfp4")]
    commands = {
        "GPTQ to 16 bits": [gptq],
        "MXFP4 to 16 bits": [mxfp4],
        "to fp8": [plain, "--quantize", "fp8"],
        "to fp8-block": [plain, "--quantize", "fp8-block"],
    }
    jobs = [Job(name, bench.weightsmith("convert", *command, "-o", bench.out)) for name, command in commands.items()]
    copy = Job("plain convert", bench.weightsmith("convert", plain, "-o", bench.out), "floor")
    yield Comparison("Quantised folders, cold", [*jobs, copy], inputs, is_cold=True)
