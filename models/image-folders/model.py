"""ResNet-18 with a new classification head."""

import torch
from torch import nn

CLASS_COUNT = 10


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        shortcut = (
            (nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels))
            if stride > 1
            else ()
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


def build_stage(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return nn.Sequential(ResidualBlock(in_channels, out_channels, stride), ResidualBlock(out_channels, out_channels, 1))


class ResNet18(nn.Module):
    """The layer names match those of timm and torchvision, so weights from either can be loaded."""

    def __init__(self) -> None:
        super().__init__()
        # ImageNet statistics for pixels from 0 to 255. They are not persistent, so a weights file may omit them.
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = build_stage(64, 64, 1)
        self.layer2 = build_stage(64, 128, 2)
        self.layer3 = build_stage(128, 256, 2)
        self.layer4 = build_stage(256, 512, 2)
        self.fc = nn.Linear(512, CLASS_COUNT)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1((pixels - self.mean) / self.deviation)).relu())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def build() -> nn.Module:
    return ResNet18()
