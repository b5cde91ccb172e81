"""Grids: the tables through which GGUF's i-quants name four or eight weights with one index.

The indices stay in the tiles, and become codes of four bits as they are read. For a group's eight runs of 32
columns, a lane has these words:

- the low bytes of the indices, in order;
- for each higher bit, as many words as a run has of those. Bit n of a byte belongs to run n;
- a word of signs for each run, where bit 4m + n belongs to column m of its nth eight. A `shifted` grid has
  instead one word like those of the higher bits, since an entry's weights share their sign.
"""

import zlib
from base64 import b64decode
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

RUNS = 8
SIGNS = 0x88888888  # in a word of eight codes


@dataclass(frozen=True)
class Grid:
    levels: tuple[int, ...]
    columns: int  # of an entry
    index_bits: int
    # A bit for each list of `columns` levels, counting with the first column fastest: whether it is an entry.
    members: str = field(repr=False)  # deflated, in base64
    shifted: bool = False  # a sign doesn't negate the level, but takes 1 from it instead of adding 1

    @property
    def codebook(self) -> tuple[int, ...]:
        """A code's top bit is its sign. With three levels, the bit below it means nothing."""
        levels = self.levels if len(self.levels) == 8 else 2 * (*self.levels, self.levels[0])
        if self.shifted:
            return *(level + 1 for level in levels), *(level - 1 for level in levels)
        return *levels, *(-level for level in levels)

    @cached_property
    def entries(self) -> NDArray[np.uint8]:
        """[entries, bytes]: their codes without signs, two to a byte."""
        (members,) = np.nonzero(
            np.unpackbits(np.frombuffer(zlib.decompress(b64decode(self.members)), np.uint8))
        )
        codes = members[:, None] // len(self.levels) ** np.arange(self.columns) % len(self.levels)
        return np.asarray(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8)

    @property
    def run_words(self) -> int:
        """That hold the low bytes of a run's indices."""
        return 8 // self.columns

    @property
    def high_start(self) -> int:
        return RUNS * self.run_words

    @property
    def signs_start(self) -> int:
        return self.high_start + (self.index_bits - 8) * self.run_words

    @property
    def words(self) -> int:
        return self.signs_start + (1 if self.shifted else RUNS)

    def codes_of(self, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """A lane's words [..., words] for a group, as 32 words of eight codes."""
        own, runs = np.ascontiguousarray(words).reshape(-1, self.words), np.arange(RUNS)[:, None]
        low = own[:, : self.high_start].view(np.uint8).reshape(len(own), RUNS, 4 * self.run_words)
        indices = low.astype(np.int64)
        for bit, start in enumerate(range(self.high_start, self.signs_start, self.run_words), 8):
            indices |= (own[:, None, start : start + self.run_words].view(np.uint8) >> runs & 1) << bit
        if self.shifted:
            signs = (own[:, None, self.signs_start :].view(np.uint8) >> runs & 1) * SIGNS
        else:
            signs = own[:, self.signs_start :, None] << 3 - np.arange(4) & SIGNS
        codes = self.entries[indices].reshape(len(own), RUNS, 16).view(np.uint32) | signs
        return np.asarray(codes, np.uint32).reshape(*words.shape[:-1], 4 * RUNS)


# Which lists are entries is ggml's choice, and part of the format. Copyright the ggml authors, MIT licence.
IQ3_S = Grid(
    (1, 3, 5, 7, 9, 11, 13, 15),
    4,
    9,
    "eNotUUFKA0EQrB1WGDxNIA/ohA2sv+jICBtPE1n/0wk5zN424gNGURDfET8g5AlC8BX2zNqHhq7qrqrZ/fk9ufeQNpfT0Vt4+nry"
    "cRUwOp8ebKq8zDoaGdLi1d3BOBPAIPCHzojA5Zzucc30HXnkhL2sIo210GZcR12UeYuw1L3CMrQGXGsPievMnz+3qU/Vczo2HSm/"
    "QdjxDN0bt4HEYI2xUbixTJU4yEsW0cuajTgB6JH6G3bc2wCBLIU0quIct7Kt4dytqlIEp5qsgYNBiRGQ6pwm0kCsh4tAB+cVP7CT"
    "isSG5DOfYKssd1WuCKpgkQ0OEKcQRcJAxvbElBeE3V53sJAKlmvXQchkodwDSuXFtnStPqMaADsdbCYt1SRiObto6SMUHDH55tAF"
    "/9cakIxYArHFXOdur6/h4tHkHD5/JJlcafIuf2HSBv4ADEBdhw==",
)
IQ3_XXS = Grid(
    (4, 12, 20, 28, 36, 44, 52, 62),
    4,
    8,
    "eNpNUUEKwzAMU0IHYacOtnue4sIekMEeZHoae4XZqc+c5TTdVEqbWJbkZHuYVODa7G5SoJvYAwumxSY4FDNSSbguQPWH8EIB3vCS"
    "oFnbkgImFsVm4itUg0pGxr2rOF6+goRqoMa2tQ/98Yy+i9piSZ0kL/Qm+s30Su5G446WIwjEmutP4XfmPpuZVNgV0OQ7K8OzoTBG"
    "lGYG89lOuByhCumK1d0GnSZlxNBBnGz/d1nPpSvyaOA4te4O0BCvnTYS4SDyew4X6W/CcF3/QoX03rCH73I3HfeSuyzHrDySEVeC"
    "ab+jO2Ygvs6ML0w=",
)
IQ2_S = Grid(
    (8, 25, 43),
    8,
    10,
    "eNptUktuBSEMi7KKOAWaFeKUESvEKRArlFPWCUz7qhaN5mdsbIOZDVu2Z8dLWlbmLnVIsky947HMbNc1klnBBYgBjZKTEG9zlqjy"
    "tPwAYiItMoWImKqNAeU9SrVYwgql0lqeVDL5Wq+gQyFYpgICnW1kh5ToQPiXxaEMbapjjzazdqqp8TwsoZExf9KDFL8EOyhTQQ1y"
    "hw1fgmjHN4U4PnFTSu7Vdnm8jXkdtp09svsyq15UowOl9jqEgJQDwUaw0AbTgXxAcAeL/kQugN+1PgTpmo/IgJgQ8Ecwaokkz9oT"
    "Dtk35XYobiM7gXR8CkpgdLPjPcktQU8t74gZzHv1Urs0pXXMN+K+Lwu73D3y/ImsDqUrDtbUkMFdX3UoTz8ry+SyYlNC8RwAp/zT"
    "YZfv2IBET6+B0MfAZJzeGjp+JuSEkcxe9KM0rqDy7fBXZmDXqF41/GYtemv6AlGinC0=",
)
IQ2_XS = Grid(
    (8, 25, 43),
    8,
    9,
    "eNpdUUuuhDAMs7KKeoqIFeKUUVeIU1SsUE85+bTQ96oZCE3i2E7v/ep3fW49ei935aY4LqYqUEXx1KO7wFJoKgJQBTd72a+3cxdl"
    "EFmXpxiwQGGHDfCyLpqAlioopzd6gQPeygkYN44pM2wNYpX2fca3AKPET+8JCCnsU9kHZqsVbhWkb7VkUgcwuGpM4YnpOahXYUvJ"
    "oWtIxmbyqk5AM8pS3tKCvM8woyja4SlVHVNrzCfMM+wNyYL2MsxeCnvZ7al5wRhJ+4u5QQFl6DzYfJ6EG+y0yppJjSb9I+EM8Q7F"
    "Euofo/3NHJKbPuK45THyKTpUuMt1P6yfkLtKjBEHU4mV7i5g4RXgIulGbEaDhX4FBrJZUHkluS9EP7ayXPIsvXVM1NdL2ucUmXsh"
    "/D+Uw++xgsG6fU+j+wMxz1/h",
)
IQ2_XXS = Grid(
    (8, 25, 43),
    8,
    8,
    "eNp1UkuuhDAMs7KyeoqIVY8ZdcUxWD7NKV+S/mDEWFQqjZ3agc9f/fBoDVoPEIAKKgSxAwqlnbCqUvzcy5evAhiC0vy81iT2J1XE"
    "QFXSaXpCzTcSKod1IlW8ZVdxrLyi47IohY9zHqVcRut4tat36qIyeZDmVZlsHZpRi6c7UDzR7RWfBumRwS4/EN6Hf2HSGEZXUsOO"
    "DNpuTptDycUjPaqlRB/a7VHs1lEXR6nbs9zLiZY0GyXZtDR57pT1NfstwzdimuNTqCzhapC/jeyQeWPO3B6x7jfseMY5hrtvzBnK"
    "q+oB/qgtJ9/TfNm/Qn/T/gHr3Cc5",
)
IQ1 = Grid(
    (-8, 0, 8),
    8,
    11,
    "eNotUk1rVEkUva+5xbSZKPe1VTEuGu0mgUdWkYmzlKrkVRIl0SpTZSv6iIKS1UAWaTehtQMdFGeEiMZsFNKNQnSlf2CYARfCbNLS"
    "M2HAIAO6cOVKXPlR3c6u6sK555x7ztNHSZPJ8VvU+k1cQqvPksOk2ZcoLLcebW0yqTAeBFLsD8fiXW/2+G1IwfgjilEuoBpx1JcE"
    "uO2ng4wiFyZJEwvjT6lVH5tgaC+DGxJe09RHIs4hcHHPUURo/qWHmcC56h1d9ReO7VSyXbVYTLO5vxaPyxRSFDYzShK40z/o1yl2"
    "NKzkVrzllNaDwi2Fa63GSJORfCEuYEnhSJChkZ70JdJRUaiIFSSS0gNa8r8dNcO7n1o56CpkMH4LWvV7CqxytNqfbAbL/Lt4KdE7"
    "wOnbtspFturFPlCGJE9lCRQUIlbZ6/wEtrO0cv5du31VHA//k21bHnVYKOW4deRx/0861R/PsQNCggQnYsCItbXmGYvUjMlqxez6"
    "jmYdTdbwiobVGTk6P1xZ/tQRS89r13bmP3z5vPB7tnz/zduvny/PT2/csGne1xZLnmbFtqp+zYY2/owOT44NnBJmuAPBMk35aZDK"
    "mSt4V93ZozhoOBK9BEUEP1vvd+WVmmVzMvrn/dKPsxt5lV/yy3zr18eHwXTvgFRfReUfZOlMia1Fg2D1pFxJyuFQjaOql7JH7v8z"
    "072UNxl1a1NHyXI6hRhI0xl7teh9BGjU1P60QeUuas3iVmjUJUPeuQhMF9UQ0Fs4hbEygyECr73d25bGBQoVecOJw3osU1bb5kWy"
    "2avZYHn4UNXjCT7wC+tfiIwMTTgzGYokve/4il5nmiiPzKagFr+nbHoVXb8Ip72kx5B/Vv4/5c1QaXX0FAJA4DIZVrQEVVjjGwnc"
    "fNXqdkPInsJ4iGJuchQmwbLsLqx/A+we4LU=",
    shifted=True,
)
