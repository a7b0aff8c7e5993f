from .errors import DivergenceError as DivergenceError
from .errors import WidrowError as WidrowError
from .filters.base import Filter as Filter
from .filters.delays import lag as lag
from .filters.lms import LMS as LMS
from .filters.nlms import NLMS as NLMS
from .filters.rls import RLS as RLS
