//! A pointer with two strides, which is how kernels pass blocks of tensors to each other.
//!
//! Its methods only compute addresses, with wrapping arithmetic, so they are safe even for positions outside the
//! buffer. The unsafe functions that take a matrix state which elements must exist.

/// A strided matrix whose extent, `[rows, columns]`, is passed separately. Strides count elements.
#[derive(Debug, PartialEq)]
pub struct Matrix<T> {
    pub start: *mut T,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl<T> Clone for Matrix<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<T> {}

impl<T> Matrix<T> {
    pub fn new(start: *mut T, row_stride: isize, column_stride: isize) -> Self {
        Self { start, row_stride, column_stride }
    }

    pub fn row_major(start: *mut T, row_stride: usize) -> Self {
        Self::new(start, row_stride as isize, 1)
    }

    /// The address of an element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_offset(row as isize * self.row_stride + column as isize * self.column_stride)
    }

    /// The submatrix that starts at this element.
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    pub fn transposed(self) -> Self {
        Self::new(self.start, self.column_stride, self.row_stride)
    }

    pub fn cast<U>(self) -> Matrix<U> {
        Matrix::new(self.start.cast(), self.row_stride, self.column_stride)
    }

    /// Whether a block of this extent is stored row after row with no gaps.
    pub fn is_dense(self, [rows, columns]: [usize; 2]) -> bool {
        (columns == 1 || self.column_stride == 1) && (rows == 1 || self.row_stride == columns as isize)
    }
}
