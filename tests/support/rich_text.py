"""A reply with one of everything that the chat page renders."""

RICH_TEXT = r"""## Solving a quadratic

For $ax^2 + bx + c = 0$ with \(a \ne 0\), the **roots** are

$$
x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}
$$


1. Compute the *discriminant*, $\Delta = b^2 - 4ac$.
2. Check its sign:
	- positive gives two real roots
	- negative gives none, see [the article](https://a.test/wiki/Root_(mathematics))


```python
def roots(a: float, b: float, c: float) -> tuple[float, float]:
    '''Both roots, the smaller first.'''
    d = math.sqrt(b**2 - 4 * a * c)  # raises if it is negative
    return (-b - d) / (2 * a), (-b + d) / (2 * a)
```


| Quantity | Formula | Value |
|:--|:--|--:|
| Norm | $\|v\| = \sqrt{\sum_i v_i^2}$ | 5.0 |
| Volume | 2*3*4 | 24 |


\[
\begin{aligned}
\int_0^\infty e^{-x} \sin x \,\mathrm{d}x &= \lim_{n \to \infty} \sum_{k=1}^n \hat{f}(k) \\
\mathbf{A} \vec{v} &= \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \left( \frac{1}{2} \right) = \boxed{42}
\end{aligned}
\]


- [x] Put it in __init__.py
- [ ] Test it with `pytest`

> A double root counts twice."""
