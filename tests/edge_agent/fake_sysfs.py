"""Provides the sysfs contents of real boards."""

RASPBERRY_PI_SYSFS = {
    "firmware/devicetree/base/model": "Raspberry Pi 4 Model B Rev 1.4\0",
    "class/thermal/thermal_zone0/type": "cpu-thermal\n",
    "class/thermal/thermal_zone0/temp": "51600\n",
    "class/hwmon/hwmon1/name": "rpi_volt\n",
    "class/hwmon/hwmon1/in0_lcrit_alarm": "0\n",
}
JETSON_SYSFS = {
    "firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "class/thermal/thermal_zone0/type": "cpu-thermal\n",
    "class/thermal/thermal_zone0/temp": "83000\n",
    "class/thermal/cooling_device0/type": "cpufreq-cpu0\n",
    "class/thermal/cooling_device0/cur_state": "0\n",
    "class/thermal/cooling_device2/type": "pwm-fan\n",
    "class/thermal/cooling_device2/cur_state": "3\n",
    "class/thermal/cooling_device4/type": "gpu-throttle-alert\n",
    "class/thermal/cooling_device4/cur_state": "0\n",
}
TEMPERATURE_PATH = "class/thermal/thermal_zone0/temp"
VOLTAGE_ALARM_PATH = "class/hwmon/hwmon1/in0_lcrit_alarm"

SIGILL_MODULE_SOURCE = "import os, signal\nos.kill(os.getpid(), signal.SIGILL)\n"
"""This module raises SIGILL on import, like a wheel built for a newer CPU."""


def write_sysfs(files, root_directory):
    for name, text in files.items():
        (root_directory / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / "sys" / name).write_text(text)
    return root_directory / "sys"
