import pytest

from pupilmark_bench.performance import tegrastats

LINE_PREFIX = "RAM 10/70MB CPU [9%@729,99%@1510,off] EMC_FREQ 1%@2133 GR3D_FREQ 5%@[612] CV0@-256C PMIC@100C tj@51.5C"


def parse_rails(rails):
    return tegrastats.parse_tegrastats([f"{LINE_PREFIX} GPU@40C {rails}"] * 2, frame_seconds=0.002)


@pytest.mark.parametrize(
    ("rails", "expected_watts"),
    [
        ("GPU 1000mW/1mW CPU 2000mW/1mW SOC 1500mW/1mW CV 0mW/0mW VDDRQ 500mW/1mW SYS5V 3000mW/1mW", 8),
        ("VDD_GPU 4000mW/1mW VDD_CPU_SOC_MSS 7000mW/1mW VIN_SYS_5V0 5000mW/1mW VIN 24000mW/1mW", 16),
        ("VDD_IN 5000mW/4000mW VDD_CPU_GPU_CV 900mW/800mW VDD_SOC 1500mW/1500mW", 5),
        ("VDD_GPU_SOC 2000mW/1mW/9mW VDD_CPU_CV 1000mW/1mW/9mW VIN_SYS_5V0 4000mW/1mW/9mW NC 0mW/0mW", 7),
        ("POM_5V_IN 3000/2000 POM_5V_GPU 100/100", 3),
    ],
    ids=["agx-xavier", "thor", "orin-nano", "agx-orin", "nano"],
)
def test_module_power_is_the_sum_of_its_rails(rails, expected_watts):
    readings = parse_rails(rails)
    assert readings.watts == expected_watts
    assert readings.millijoules_per_frame == pytest.approx(2 * expected_watts)


def test_power_is_none_without_known_rails():
    readings = parse_rails("")
    assert (readings.watts, readings.millijoules_per_frame) == (None, None)


def test_clocks_and_temperature_are_parsed():
    readings = parse_rails("VDD_IN 5000mW/4000mW")
    assert (readings.cpu_mhz, readings.gpu_mhz, readings.hottest_celsius) == (1510, 612, 51.5)


def test_machine_without_tegrastats_has_no_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tegrastats.measure_under_load(lambda: 1) is None


def test_tegrastats_is_sampled_under_load(tmp_path, monkeypatch):
    script = tmp_path / "tegrastats"
    script.write_text("#!/bin/sh\nwhile :; do echo 'VDD_IN 6000mW/6000mW'; sleep 0.05; done\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(tegrastats, "_LOAD_SECONDS", 1)
    assert tegrastats.measure_under_load(lambda: 1).watts == 6
