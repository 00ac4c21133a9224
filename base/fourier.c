/* A row holds width / 2 complex numbers, real parts first, so the real part of a * conj(b), summed along it, is the dot
 * product. All columns go through one radix-2 transform together, and its butterflies are loops that vectorize. */
#include "base/fourier.h"

#include <math.h>

int64_t rf_fourier_length(int64_t count) {
    int64_t length = 2;
    while (length < 2 * count) length *= 2;
    return length;
}

/* (a, b) = (a + b, (a - b) * (cosine + i * sine)) */
static void butterfly(float *restrict a, float *restrict b, int64_t half, float cosine, float sine) {
    for (int64_t c = 0; c < half; c++) {
        const float real = a[c] - b[c], imaginary = a[half + c] - b[half + c];
        a[c] += b[c];
        a[half + c] += b[half + c];
        b[c] = real * cosine - imaginary * sine;
        b[half + c] = real * sine + imaginary * cosine;
    }
}

/* In place. Frequency f ends in row reversed(f). */
static void transform(float *x, int64_t length, int64_t width) {
    for (int64_t span = length / 2; span > 0; span /= 2) {
        const double turn_cosine = cos(M_PI / (double)span), turn_sine = -sin(M_PI / (double)span);
        for (int64_t first = 0; first < length; first += 2 * span) {
            double cosine = 1, sine = 0;
            for (int64_t row = first; row < first + span; row++) {
                butterfly(x + row * width, x + (row + span) * width, width / 2, (float)cosine, (float)sine);
                const double next = cosine * turn_cosine - sine * turn_sine;
                sine = cosine * turn_sine + sine * turn_cosine;
                cosine = next;
            }
        }
    }
}

static int64_t reversed(int64_t index, int64_t length) {
    int64_t bits = 0;
    for (; length > 1; length /= 2, index /= 2) bits = 2 * bits + index % 2;
    return bits;
}

/* The inverse transform of a spectrum has the real part of its conjugate's transform, over the length. */
void rf_correlate(float *out, float *a, float *b, int64_t count, int64_t width) {
    const int64_t length = rf_fourier_length(count), half = width / 2;
    transform(a, length, width);
    transform(b, length, width);
    for (int64_t row = 0; row < length; row++) {
        float *x = a + row * width, real = 0, imaginary = 0;
        const float *y = b + row * width;
        for (int64_t c = 0; c < half; c++) {
            real += x[c] * y[c] + x[half + c] * y[half + c];
            imaginary += x[c] * y[half + c] - x[half + c] * y[c];
        }
        x[0] = real;
        x[1] = imaginary;
    }
    for (int64_t f = 0; f < length; f++)
        for (int part = 0; part < 2; part++) b[2 * f + part] = a[reversed(f, length) * width + part];
    transform(b, length, 2);
    for (int64_t lag = 0; lag < count; lag++) out[lag] = b[2 * reversed(lag, length)] / (float)length;
}
